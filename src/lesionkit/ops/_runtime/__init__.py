"""Infrastructure that the operators share: dispatch, compilation, threading, SIMD types and autograd integration."""
