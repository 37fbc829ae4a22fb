from gpu_dra.cli.main import main

main()
