from sunformer.cli.main import start

start()
