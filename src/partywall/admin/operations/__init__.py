"""Every administrative operation, once. The admin API and the commands are made of these."""

from partywall.admin.operations import (
    incident_operations,
    model_operations,
    record_operations,
    tenant_operations,
)

OPERATIONS = {
    operation.name: operation
    for module in (tenant_operations, model_operations, incident_operations, record_operations)
    for operation in module.operations
}
