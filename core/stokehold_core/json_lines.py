from stokehold_core.json_codec import json_line as json_line
