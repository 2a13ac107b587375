from nibbletune.cli import main

main()
