"""What embed and pool jobs mean, whichever back end runs the model."""
