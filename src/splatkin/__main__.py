from splatkin.cli import run

run()
