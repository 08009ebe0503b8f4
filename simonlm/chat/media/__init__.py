"""Reading a request's images and PDFs into a prompt."""
