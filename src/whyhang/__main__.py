from whyhang.cli import main

main()
