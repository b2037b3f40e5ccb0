"""A chat that runs on several workers. Run: python -m examples.chat -h"""
