"""The HTTP server.

- A route that only reports something, as `/status` does, is a method of `App` (app.py).
- A route that generates text is a subclass of `ParsedRequest` in protocols/, which reads the body
  and formats the response. List it in routes.py, and it gets the queue, the memory limits,
  streaming and cancellation. protocols/completions.py is the shortest example.

A request for text goes through these files:

    app.py              checks the key, and finds the route
    request_handler.py  reads the body, and waits until the request's memory is free
    protocols/          turns the JSON into choices (choice.py), and the choices back into JSON
    engine_loop.py      runs the choices on the engine's thread
    response_writer.py  sends the JSON, the stream of events or the error

server.py starts and stops all of this, and limits.py works out how much memory it may take.
"""
