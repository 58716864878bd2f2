"""What a network is: its layers, its program of primitives, its files and its inputs."""
