"""What every API's requests for vectors and for rankings have in common."""
