"""What one job may hold. docs/limits.md repeats these for users."""

MAX_JOB_BYTES = 64 * 2**20
MAX_RESULT_BYTES = 256 * 2**20
MAX_INPUTS = 16_384  # texts, pairs or rows in one task
MAX_NESTING = 64
MAX_CHOICES = 128  # `n`
MAX_PARAMS_VALUES = 300_000  # enough to name every token of the largest vocabularies
MAX_CONVERSATION_VALUES = 100_000  # a plain message is three: itself, its role and its text
MAX_STOP_STRINGS = 1024  # the engine looks for each one after every token
MAX_TOOLS = 1024
MAX_LABELS = 1000
MAX_LABEL_LENGTH = 1000  # in characters
MAX_LABEL_TOKENS = 100_000  # in all spellings of all labels; each may be a request to the engine
MAX_RECORDING_BYTES = 25 * 2**20  # as at OpenAI, and in vLLM
MAX_REPEATED_CHARACTERS = 256 * 2**20  # an echo in each choice, a query with each document, each row's params
MAX_NAME_LENGTH = 256  # of a tenant or an idempotency key
MAX_URL_LENGTH = 2048
MAX_METADATA_BYTES = 4096  # as JSON; it is copied at each change of the job's state
MAX_DEADLINE_SECONDS = 366 * 86_400
