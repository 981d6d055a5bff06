from fastnn_client._cli.app import main

main()
