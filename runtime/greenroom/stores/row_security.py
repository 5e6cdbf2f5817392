"""PostgreSQL's row-level security: a role other than the tables' owner reaches only the tenant it is bound to.

The binding is a row that only the owner can write. A session setting would not do, since any connection can set one.
The policies are not forced on the owner, because a Runner's commits span tenants.
"""

from greenroom.schema.errors import StoreError
from greenroom.stores.database import Transaction
from greenroom.stores.tables import RUN_TABLES

_IS_CALLER = "role = quote_ident(current_user)::regrole"
_OWN_TENANT = f"tenant = (SELECT b.tenant FROM tenant_roles b WHERE {_IS_CALLER})"

ROW_SECURITY = (
    "CREATE TABLE tenant_roles (role REGROLE PRIMARY KEY, tenant TEXT NOT NULL)",
    *(
        f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY"
        for table in ("greenroom", "owners", "tenant_roles", "runs", *RUN_TABLES)
    ),
    "GRANT SELECT ON tenant_roles TO PUBLIC",
    f"CREATE POLICY own_binding ON tenant_roles FOR SELECT USING ({_IS_CALLER})",
    "CREATE POLICY read_only ON greenroom FOR SELECT USING (true)",
    # No INSERT: a role that could choose a run's id could leave records for a later run of another tenant to inherit.
    *(
        f"CREATE POLICY tenant_{command} ON runs FOR {command} USING ({_OWN_TENANT})"
        for command in ("select", "update", "delete")
    ),
    *(
        f"CREATE POLICY own_runs ON {table} USING (EXISTS (SELECT 1 FROM runs WHERE runs.id = {table}.run))"
        for table in RUN_TABLES
    ),
)


async def require_access(transaction: Transaction, name: str) -> None:
    """Under the policies a Runner could hold no lease, and a full store would pass for an empty one."""
    if await transaction.rows("SELECT 1 WHERE row_security_active('runs')"):
        raise StoreError(
            f"Row-level security hides runs in the store {name} from this role. "
            "Use the role that owns its tables, or a member of that role."
        )
