"""What `Follower` starts."""

from foldwise.sync.follower import serve

if __name__ == "__main__":
    serve()
