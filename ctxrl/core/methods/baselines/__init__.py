"""The rewards that SVM's paper compares itself with."""
