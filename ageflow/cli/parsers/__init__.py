"""The argument parser of each command. These modules import no torch."""
