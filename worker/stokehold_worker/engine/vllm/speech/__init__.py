"""Recordings in a conversation, and Whisper's transcripts."""
