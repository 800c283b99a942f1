"""Checkpoints that several ranks wrote in pieces: DCP, ZeRO, and a file for each rank."""
