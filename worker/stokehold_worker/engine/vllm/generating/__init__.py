"""Generate jobs: completions, chats, labels and scoring."""
