"""From files and datasets to shuffled rows of tokens for training, in bounded memory."""
