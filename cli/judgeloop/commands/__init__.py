"""Each module here adds its commands in `register(app)`, and imports services only inside them."""
