// The objects that NVML allocates in the module, and the route of a control call.
#include "stand-in.h"

#include <class/cl0005.h>
#include <class/cl0080.h>
#include <class/clc637.h>
#include <ctrl/ctrl0000/ctrl0000client.h>
#include <nv-ioctl.h>
#include <nv_escape.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/ioctl.h>

static const struct { NvU32 command; const char *name; } control_names[] = {
#include "control-names.inc" // fetch makes it from the headers
};

// A client is its own root object. Handles are unique only within a client. A free slot has client 0.
static struct object {
    NvHandle client, handle, parent;
    NvU32 class;
    struct target target;
} objects[4096];

static struct object *find(NvHandle client, NvHandle handle) {
    EACH(object, objects)
        if (object->client == client && object->handle == handle) return object;
    return NULL;
}

// The longer form of this call, NVOS64, begins with the same fields.
static NvU32 allocate(NVOS21_PARAMETERS *call) {
    static NvHandle next_handle = 0xc1d00001;
    struct object *slot = find(0, 0), *parent = call->hRoot ? find(call->hRoot, call->hObjectParent) : NULL;
    if (!slot) return NV_ERR_NO_MEMORY;
    if (!call->hObjectNew) call->hObjectNew = next_handle++;
    struct target target = parent ? parent->target : (struct target){NONE, NONE};
    if (call->hClass == NV01_DEVICE_0) target.gpu = ((NV0080_ALLOC_PARAMETERS *)call->pAllocParms)->deviceId;
    if (call->hClass == AMPERE_SMC_PARTITION_REF && parent) // From now on the parent speaks for that instance too.
        parent->target.instance = target.instance = ((NVC637_ALLOCATION_PARAMETERS *)call->pAllocParms)->swizzId;
    if (call->hClass == NV01_EVENT_OS_EVENT) {
        NV0005_ALLOC_PARAMETERS *event = call->pAllocParms;
        if ((event->notifyIndex & 0xffff) == NV2080_NOTIFIERS_RC_ERROR) watch_xids(target.gpu, call->hObjectNew, (long)event->data);
    }
    NvHandle client = call->hRoot ? call->hRoot : call->hObjectNew;
    *slot = (struct object){client, call->hObjectNew, call->hObjectParent, call->hClass, target};
    LOG("allocate %x/%x of class %x\n", client, slot->handle, slot->class);
    return NV_OK;
}

static NvU32 release(NvHandle client, NvHandle handle) {
    struct object *object = client ? find(client, handle) : NULL;
    if (!object) return NV_ERR_OBJECT_NOT_FOUND;
    struct object gone = *object, *parent = find(client, object->parent);
    *object = (struct object){0};
    if (gone.class == AMPERE_SMC_PARTITION_REF && parent) parent->target.instance = NONE;
    EACH(child, objects)
        if (child->client == client && (child->parent == handle || handle == client)) release(client, child->handle);
    LOG("free %x/%x\n", client, handle);
    return NV_OK;
}

static NvU32 describe_handle(NvHandle client, NV0000_CTRL_CLIENT_GET_HANDLE_INFO_PARAMS *p) {
    struct object *object = find(client, p->hObject);
    if (!object) return NV_ERR_OBJECT_NOT_FOUND;
    p->data.iResult = p->index == NV0000_CTRL_CMD_CLIENT_GET_HANDLE_INFO_INDEX_PARENT ? object->parent : object->class;
    return NV_OK;
}

static NvU32 answer_control(struct target target, NvU32 command, void *params) {
    if (target.gpu == NONE) return answer_for_system(command, params);
    NvU32 status = answer_for_gpu(target, command, params);
    if (status == UNKNOWN_CONTROL) status = answer_for_health(target, command, params);
    if (status == UNKNOWN_CONTROL) status = answer_for_mig(target, command, params);
    return status;
}

static NvU32 control(NVOS54_PARAMETERS *call) {
    struct object *object = find(call->hClient, call->hObject);
    NvU32 status = !object ? NV_ERR_OBJECT_NOT_FOUND
        : call->cmd == NV0000_CTRL_CMD_CLIENT_GET_HANDLE_INFO ? describe_handle(call->hClient, call->params)
        : answer_control(object->target, call->cmd, call->params);
    const char *name = "(not in the headers)";
    EACH(entry, control_names)
        if (entry->command == call->cmd) name = entry->name;
    if (status != UNKNOWN_CONTROL) {
        LOG("control %08x %s: status %x\n", call->cmd, name, status);
        return status;
    }
    LOG("UNKNOWN control %08x %s: answered with zeros\n", call->cmd, name);
    return NV_OK; // The caller's zeroed parameters stay as they are.
}

static void answer_ioctl(int fd, unsigned number, void *argument) {
    if (number == NV_ESC_CHECK_VERSION_STR) {
        ((nv_ioctl_rm_api_version_t *)argument)->reply = NV_RM_API_VERSION_REPLY_RECOGNIZED;
    } else if (number == NV_ESC_CARD_INFO) {
        for (int gpu = 0; gpu < GPU_COUNT; gpu++)
            ((nv_ioctl_card_info_t *)argument)[gpu] = (nv_ioctl_card_info_t){
                .valid = true, .gpu_id = GPU_ID(gpu), .minor_number = gpu,
                .pci_info = {.bus = PCI_BUS(gpu), .vendor_id = PCI_VENDOR, .device_id = PCI_DEVICE}};
    } else if (number == NV_ESC_RM_ALLOC) {
        NVOS21_PARAMETERS *call = argument;
        call->status = allocate(call);
    } else if (number == NV_ESC_RM_FREE) {
        NVOS00_PARAMETERS *call = argument;
        call->status = release(call->hRoot, call->hObjectOld);
    } else if (number == NV_ESC_RM_CONTROL) {
        NVOS54_PARAMETERS *call = argument;
        call->status = control(call);
    } else if (number == NV_ESC_RM_GET_EVENT_DATA) {
        NVOS41_PARAMETERS *call = argument;
        call->status = take_event(fd, call->pEvent, &call->MoreEvents);
    } else {
        LOG("UNKNOWN ioctl %u: answered with zeros\n", number);
    }
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != NV_IOCTL_MAGIC) return REAL(ioctl)(fd, request, argument);
    pthread_mutex_lock(&lock);
    answer_ioctl(fd, _IOC_NR(request), argument);
    pthread_mutex_unlock(&lock);
    return 0;
}
