"""What a graph holds and where it reads from, for the writer and for judging side effects."""
