"""The parts of `report`: what it says, and the two forms in which it says it."""
