"""What every dialect shares: reading a JSON body, the fields of a request, errors and streaming."""
