"""What one turn is and how it stops. This layer imports no other."""
