"""The ways to run a `ReactionStateEvolution`: by its equations, in Euler-multinomial steps, or event by event."""
