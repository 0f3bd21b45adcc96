"""Rules that simplify a float draft, for any format. Every layer saved is one rounding less."""
