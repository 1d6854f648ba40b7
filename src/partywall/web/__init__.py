"""What the console and the customer's page share: templates, charts, the style and the scripts.

A page is rendered on the server. Its script only keeps it current, and sends its forms to the API.
"""
