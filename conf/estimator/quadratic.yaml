name: quadratic
# The number of leading components that are also squared; null squares all.
squared_terms: null
