"""The real server with one fault planted in it. Nothing on the serving path imports this."""
