"""The motions that scripted demonstrators are made of."""
