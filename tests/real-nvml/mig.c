// MIG. To the module, a GPU instance is a "partition", and a compute instance an "exec partition".
#include "stand-in.h"

#include <ctrl/ctrlc637.h>
#include <ctrl/ctrlc638.h>

#define MEMORY_SLICES 8
#define FLAG_FIELD(flag, field) DRF_VAL(2080, _CTRL_GPU_PARTITION_FLAG, _##field, flag)
#define FLAG(memory, compute)                                           \
    (DRF_DEF(2080, _CTRL_GPU_PARTITION_FLAG, _MEMORY_SIZE, _##memory) | \
     DRF_DEF(2080, _CTRL_GPU_PARTITION_FLAG, _COMPUTE_SIZE, _##compute))

#define WITH_MEDIA DRF_DEF(2080, _CTRL_GPU_PARTITION_FLAG, _REQ_DEC_JPG_OFA, _ENABLE)

// The figures are those of `nvidia-smi mig -lgip` in NVIDIA's MIG User Guide. Each decoder comes with a JPEG engine.
static const struct profile profiles[] = {
    {FLAG(EIGHTH, EIGHTH), 1, 16, 7, 1, 1, 0, 9984},              // 1g.10gb
    {FLAG(EIGHTH, EIGHTH) | WITH_MEDIA, 1, 16, 7, 1, 1, 1, 9984}, // 1g.10gb+me
    {FLAG(QUARTER, MINI_QUARTER), 1, 26, 4, 1, 1, 0, 20096},      // 1g.20gb
    {FLAG(QUARTER, QUARTER), 2, 32, 3, 2, 2, 0, 20096},           // 2g.20gb
    {FLAG(HALF, MINI_HALF), 3, 60, 2, 3, 3, 0, 40448},            // 3g.40gb
    {FLAG(HALF, HALF), 4, 64, 1, 4, 4, 0, 40448},                 // 4g.40gb
    {FLAG(FULL, FULL), 7, 132, 1, 8, 7, 1, 81152},                // 7g.80gb
};

typedef NV2080_CTRL_GPU_PARTITION_SPAN span;

static const struct profile *by_compute_size(NvU32 size) {
    EACH(profile, profiles)
        if (FLAG_FIELD(profile->flag, COMPUTE_SIZE) == size) return profile;
    return profiles;
}

static const struct profile *by_flag(NvU32 flag) {
    const struct profile *plain = by_compute_size(FLAG_FIELD(flag, COMPUTE_SIZE));
    return flag & WITH_MEDIA && plain == profiles ? plain + 1 : plain;
}

// The GPU has one optical flow accelerator.
static bool has_engines_for(const struct gpu *gpu, const struct profile *profile) {
    EACH(other, gpu->instances)
        if (other->exists && other->profile.flow_accelerators && profile->flow_accelerators) return false;
    return true;
}

static span span_of(const struct profile *profile, NvU32 place) {
    NvU32 width = MEMORY_SLICES >> FLAG_FIELD(profile->flag, MEMORY_SIZE);
    return (span){place * width, (place + 1) * width - 1};
}

static bool is_free(const struct gpu *gpu, span wanted) {
    EACH(other, gpu->instances)
        if (other->exists && other->span.lo <= wanted.hi && wanted.lo <= other->span.hi) return false;
    return true;
}

static NvU32 create_instance(int index, NV2080_CTRL_GPU_SET_PARTITION_INFO *p) {
    struct gpu *gpu = gpu_state(index);
    const struct profile *profile = by_flag(p->partitionFlag);
    if (!has_engines_for(gpu, profile)) return NV_ERR_INSUFFICIENT_RESOURCES;
    for (NvU32 place = 0; place < profile->places; place++) {
        span here = span_of(profile, place);
        if (!is_free(gpu, here) || (FLAG_FIELD(p->partitionFlag, PLACE_AT_SPAN) && here.lo != p->placement.lo)) continue;
        p->swizzId = (1 << FLAG_FIELD(profile->flag, MEMORY_SIZE)) - 1 + place;
        gpu->instances[p->swizzId] = (struct instance){.exists = true, .profile = *profile, .span = here};
        publish_capability((struct target){index, p->swizzId}, false, true);
        return NV_OK;
    }
    return NV_ERR_INSUFFICIENT_RESOURCES;
}

// `own` is the instance that the caller has subscribed to, or NULL.
static NvU32 answer_for_parent(struct target target, struct instance *own, NvU32 command, void *params) {
    struct gpu *gpu = gpu_state(target.gpu);
    switch (command) {
    case NV2080_CTRL_CMD_GPU_SET_PARTITIONING_MODE: {
        NV2080_CTRL_GPU_SET_PARTITIONING_MODE_PARAMS *p = params;
        if (has_condition(target.gpu, "vgpu")) return NV_ERR_NOT_SUPPORTED; // as subdeviceCtrlCmdGpuSetPartitioningMode
        if (!is_free(gpu, (span){0, MEMORY_SLICES - 1})) return NV_ERR_STATE_IN_USE;
        gpu->mig = p->partitioningMode != NV2080_CTRL_GPU_SET_PARTITIONING_MODE_REPARTITIONING_LEGACY;
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_DESCRIBE_PARTITIONS: {
        NV2080_CTRL_GPU_DESCRIBE_PARTITIONS_PARAMS *p = memset(params, 0, sizeof *p);
        EACH(each, profiles)
            p->partitionDescs[p->descCount++] = (NV2080_CTRL_GPU_DESCRIBE_PARTITIONS_INFO){
                .partitionFlag = each->flag, .memorySize = each->mib << 20, .smCount = each->sms,
                .grCount = each->gpcs, .gpcCount = each->gpcs, .virtualGpcCount = each->gpcs, .ceCount = each->copy_engines,
                .nvDecCount = each->decoders, .nvJpgCount = each->decoders, .nvOfaCount = each->flow_accelerators};
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_GET_PARTITION_CAPACITY: {
        NV2080_CTRL_GPU_GET_PARTITION_CAPACITY_PARAMS *p = params;
        const struct profile *profile = by_flag(p->partitionFlag);
        p->availableSpansCount = 0;
        for (NvU32 place = 0; place < profile->places; place++) {
            p->totalSpans[place] = span_of(profile, place);
            if (is_free(gpu, p->totalSpans[place])) p->availableSpans[p->availableSpansCount++] = p->totalSpans[place];
        }
        p->partitionCount = p->availableSpansCount;
        p->totalPartitionCount = p->totalSpansCount = profile->places;
        if (profile->flow_accelerators) {
            p->totalPartitionCount = 1;
            p->partitionCount = p->partitionCount && has_engines_for(gpu, profile);
        }
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_SET_PARTITIONS: {
        NV2080_CTRL_GPU_SET_PARTITION_INFO *p = ((NV2080_CTRL_GPU_SET_PARTITIONS_PARAMS *)params)->partitionInfo;
        if (!gpu->mig) return NV_ERR_NOT_SUPPORTED; // as subdeviceCtrlCmdGpuSetPartitions
        if (p->bValid) return create_instance(target.gpu, p);
        if (gpu->instances[p->swizzId].has_compute) return NV_ERR_STATE_IN_USE;
        gpu->instances[p->swizzId].exists = false;
        publish_capability((struct target){target.gpu, p->swizzId}, false, false);
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_GET_ACTIVE_PARTITION_IDS: {
        NV2080_CTRL_GPU_GET_ACTIVE_PARTITION_IDS_PARAMS *p = memset(params, 0, sizeof *p);
        if (!gpu->mig) return NV_ERR_NOT_SUPPORTED; // as subdeviceCtrlCmdGpuGetActivePartitionIds
        EACH(each, gpu->instances)
            if (each->exists) p->swizzId[p->partitionCount++] = each - gpu->instances;
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_GET_PARTITIONS: {
        NV2080_CTRL_GPU_GET_PARTITIONS_PARAMS *p = params;
        p->validPartitionCount = 0;
        EACH(each, gpu->instances) {
            if (!each->exists || !(p->bGetAllPartitionInfo || each == own)) continue;
            NvU32 gpcs = each->profile.gpcs;
            p->queryPartitionInfo[p->validPartitionCount++] = (NV2080_CTRL_GPU_GET_PARTITION_INFO){
                .bValid = true, .swizzId = each - gpu->instances, .partitionFlag = each->profile.flag, .span = each->span,
                .memSize = each->profile.mib << 20, .smCount = each->profile.sms,
                .grEngCount = gpcs, .gpcCount = gpcs, .virtualGpcCount = gpcs, .ceCount = each->profile.copy_engines,
                .nvDecCount = each->profile.decoders, .nvJpgCount = each->profile.decoders,
                .nvOfaCount = each->profile.flow_accelerators};
        }
        return NV_OK;
    }
    case NV2080_CTRL_CMD_GPU_GET_COMPUTE_PROFILES: { // All that fit, so 1g.20gb has two: of 16 and of 26 SMs.
        NV2080_CTRL_GPU_GET_COMPUTE_PROFILES_PARAMS *p = memset(params, 0, sizeof *p);
        EACH(each, profiles)
            if (!(each->flag & WITH_MEDIA) && (!own || each->sms <= own->profile.sms))
                p->profiles[p->profileCount++] = (NV2080_CTRL_GPU_COMPUTE_PROFILE){
                    .computeSize = FLAG_FIELD(each->flag, COMPUTE_SIZE), .gpcCount = each->gpcs, .smCount = each->sms};
        return NV_OK;
    }
    }
    return UNKNOWN_CONTROL;
}

NvU32 answer_for_mig(struct target target, NvU32 command, void *params) {
    if (target.instance == NONE) return answer_for_parent(target, NULL, command, params);
    // The one compute instance has id 0.
    struct instance *own = &gpu_state(target.gpu)->instances[target.instance];
    switch (command) {
    case NVC637_CTRL_CMD_EXEC_PARTITIONS_GET_PROFILE_CAPACITY: {
        NVC637_CTRL_EXEC_PARTITIONS_GET_PROFILE_CAPACITY_PARAMS *p = params;
        p->totalProfileCount = p->totalSpansCount = 1;
        p->profileCount = p->availableSpansCount = !own->has_compute;
        p->totalSpans[0].hi = p->availableSpans[0].hi = by_compute_size(p->computeSize)->gpcs - 1;
        return NV_OK;
    }
    case NVC637_CTRL_CMD_EXEC_PARTITIONS_CREATE: {
        NVC637_CTRL_EXEC_PARTITIONS_CREATE_PARAMS *p = params;
        if (own->has_compute) return NV_ERR_INSUFFICIENT_RESOURCES;
        own->compute = *by_compute_size(p->execPartInfo[0].computeSize);
        own->has_compute = !p->bQuery;
        publish_capability(target, true, own->has_compute);
        return NV_OK;
    }
    case NVC637_CTRL_CMD_EXEC_PARTITIONS_DELETE:
        if (has_condition(target.gpu, "busy")) return NV_ERR_STATE_IN_USE;
        own->has_compute = false;
        publish_capability(target, true, false);
        return NV_OK;
    case NVC637_CTRL_CMD_EXEC_PARTITIONS_GET: {
        NVC637_CTRL_EXEC_PARTITIONS_GET_PARAMS *p = params;
        p->execPartCount = own->has_compute;
        p->execPartInfo[0] = (NVC637_CTRL_EXEC_PARTITIONS_INFO){
            .computeSize = FLAG_FIELD(own->compute.flag, COMPUTE_SIZE),
            .gpcCount = own->compute.gpcs, .smCount = own->compute.sms};
        return NV_OK;
    }
    case NVC637_CTRL_EXEC_PARTITIONS_GET_ACTIVE_IDS: {
        NVC637_CTRL_EXEC_PARTITIONS_GET_ACTIVE_IDS_PARAMS *p = params;
        p->execPartCount = own->has_compute;
        write_uuid(p->execPartUuid[0].str, false, target);
        return NV_OK;
    }
    case NVC638_CTRL_CMD_GET_UUID:
        write_uuid(((NVC638_CTRL_GET_UUID_PARAMS *)params)->uuid, true, target);
        write_uuid(((NVC638_CTRL_GET_UUID_PARAMS *)params)->uuidStr, false, target);
        return NV_OK;
    }
    return answer_for_parent(target, own, command, params);
}
