from ddqn_lab.cli import main

if __name__ == "__main__":
    main()
