"""What lets the outputs of earlier releases open, resume and update."""
