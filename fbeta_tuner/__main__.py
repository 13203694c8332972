from fbeta_tuner.cli.main import run_program

run_program()
