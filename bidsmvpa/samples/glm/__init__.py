"""Each run's GLM, as a linear map from volumes to samples. No image is read here."""
