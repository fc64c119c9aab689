"""What a key may do with jobs and the fleet, each as one function. All routes to them share these.

A caller sends requests and job ids. It never names a tenant, a queue or a key, or writes a Celery message.
"""
