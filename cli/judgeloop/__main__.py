from judgeloop.main import main

main()
