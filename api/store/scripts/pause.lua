-- Pauses a worker, a host or all of them, for so many seconds or until further notice.
call('ZREMRANGEBYSCORE', 'haloq:pauses', '-inf', now)
call('ZADD', 'haloq:pauses', args.seconds and now + args.seconds or '+inf', args.target)
