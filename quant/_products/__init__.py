"""Matrix products and convolutions of codes, with no runtime's rounding in them."""
