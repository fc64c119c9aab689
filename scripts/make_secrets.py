"""Writes new random secrets to a file that only its owner can read. It never replaces one."""

import base64
import os
import secrets
import sys

with open(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
    print(f"REDIS_PASSWORD={secrets.token_hex(16)}", file=file)
    print(f"STOKEHOLD_API_KEY={secrets.token_hex(24)}", file=file)
    print(f"STOKEHOLD_WEBHOOK_SECRET=whsec_{base64.b64encode(secrets.token_bytes(24)).decode()}", file=file)
    print(f"FLOWER_BASIC_AUTH=admin:{secrets.token_hex(12)}", file=file)
