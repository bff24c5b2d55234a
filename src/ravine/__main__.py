from ravine.cli import main

main()
