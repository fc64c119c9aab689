"""Every command and interface, beside the plain script that a user would write instead."""
