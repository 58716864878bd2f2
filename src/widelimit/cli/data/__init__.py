"""Users' data files, as arrays that suit a network."""
