-- The least that wakegate needs. Run once, as a superuser, in its database, before the first `wakegate migrate`.
-- Then give both roles a password (\password wakegate), and for each table that routines watch:
--     GRANT SELECT ON public.tickets TO wakegate;

-- Runs `wakegate migrate`, and nothing else.
CREATE ROLE wakegate_owner LOGIN;
CREATE SCHEMA wakegate AUTHORIZATION wakegate_owner;

-- Runs the daemon and the other commands. It can change wakegate's rows, but not its tables or triggers.
-- NOINHERIT: once granted an owner's db_role, it has that role's rights only while it reads for that owner.
CREATE ROLE wakegate LOGIN NOINHERIT;
GRANT USAGE ON SCHEMA wakegate TO wakegate;

-- To see that the capture triggers are still right, `migrate` has to see the tables that the daemon sees.
GRANT wakegate TO wakegate_owner;

-- As defaults, so that they also cover what later migrations create.
ALTER DEFAULT PRIVILEGES FOR ROLE wakegate_owner IN SCHEMA wakegate
    GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO wakegate;
ALTER DEFAULT PRIVILEGES FOR ROLE wakegate_owner IN SCHEMA wakegate
    GRANT USAGE ON SEQUENCES TO wakegate;
