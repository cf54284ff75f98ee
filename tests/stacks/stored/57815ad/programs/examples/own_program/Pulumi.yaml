name: own-program
runtime: python
