from _vramscope_launcher import main

main()
