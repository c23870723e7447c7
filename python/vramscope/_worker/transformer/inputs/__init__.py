"""What a model is given: tokens, images and sound. `feed` makes a batch of them."""
