from trioturns.cli import main

main(prog_name="trioturns")
