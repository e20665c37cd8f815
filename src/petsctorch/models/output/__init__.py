"""How a model's state reaches people: files, pictures, datasets and a progress bar."""
