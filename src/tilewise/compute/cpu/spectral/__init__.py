"""The SVD and the Hermitian eigenproblem of a small matrix, such as a symmetry sector.

Both reduce it by Householder's reflections and then take implicit QR steps, as LAPACK does for the
smallest matrices. Here every vector is a padded row, so all loops run on whole registers.
"""
