/* The stand-in catches what it promises to, and the transport survives its faults. On 2 ranks. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/transfer.h"
#include "tests/comm/check.h"
#include "tests/fake_gpu/communicator.h"
#include "tests/support/ranks.h"

enum { COUNT = 8 };

static struct {
    ncclComm_t comm, other;
    cudaStream_t stream;
    float *a, *b;
    int rank, peer;
} gpu;

static void open_gpu(void)
{
    ncclUniqueId id;
    gpu.rank = world.comm->rank;
    gpu.peer = 1 - gpu.rank;
    ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    assert_int_equal(ncclCommInitRankConfig(&gpu.comm, 2, id, gpu.rank, NULL), ncclSuccess);
    assert_int_equal(ncclCommSplit(gpu.comm, 0, gpu.rank, &gpu.other, NULL), ncclSuccess);
    cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking);
    cudaMalloc((void **)&gpu.a, COUNT * sizeof(float));
    cudaMalloc((void **)&gpu.b, COUNT * sizeof(float));
    fake_gpu.tolerant = true;
}

/* Messages of aborted calls must not reach the next test. */
static void drop_messages(void)
{
    char message[4096];
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Send(NULL, 0, MPI_BYTE, 1 - world.comm->rank, FAKE_DATA_TAG, MPI_COMM_WORLD);
    for (int size = 1; size > 0;) {
        MPI_Status status;
        MPI_Recv(message, sizeof message, MPI_BYTE, 1 - world.comm->rank, MPI_ANY_TAG,
                 MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &size);
    }
}

static void close_gpu(void)
{
    ncclGroupStart();
    ncclCommAbort(gpu.comm);
    ncclCommAbort(gpu.other);
    ncclGroupEnd();
    cudaFree(gpu.a);
    cudaFree(gpu.b);
    cudaStreamDestroy(gpu.stream);
    drop_messages();
    fake_gpu.tolerant = false;
}

static void assert_violation(const char *words)
{
    while (!fake_gpu.violation[0] && cudaStreamQuery(gpu.stream) == cudaErrorNotReady)
        continue;
    if (!strstr(fake_gpu.violation, words))
        fail_msg("\"%s\" lacks \"%s\"", fake_gpu.violation, words);
    fake_gpu.violation[0] = '\0';
}

static void work_waits_until_its_stream_is_waited_on(void **state)
{
    (void)state;
    float values[2] = {1 + (float)world.comm->rank, 0};
    open_gpu();
    cudaMemcpyAsync(gpu.a, values, sizeof(float), cudaMemcpyHostToDevice, gpu.stream);
    ncclAllReduce(gpu.a, gpu.a, 1, ncclFloat32, ncclSum, gpu.comm, gpu.stream);
    cudaMemcpyAsync(values + 1, gpu.a, sizeof(float), cudaMemcpyDeviceToHost, gpu.stream);
    cudaStreamSynchronize(NULL);
    assert_true(values[1] == 0);
    cudaStreamSynchronize(gpu.stream);
    assert_true(values[1] == 3);
    close_gpu();
}

static void the_host_cannot_touch_device_memory(void **state)
{
    (void)state;
    int status = 0;
    open_gpu();
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        *(volatile float *)gpu.a = 1;
        _exit(0);
    }
    waitpid(child, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    close_gpu();
}

static void bad_buffers_are_caught(void **state)
{
    (void)state;
    float host[COUNT];
    open_gpu();
    assert_int_not_equal(ncclAllReduce(host, gpu.b, 1, ncclFloat32, ncclSum, gpu.comm, gpu.stream),
                         ncclSuccess);
    assert_violation("a host pointer");
    cudaMemcpyAsync(gpu.a, host, 4, cudaMemcpyDeviceToDevice, gpu.stream);
    assert_violation("a host pointer");
    ncclAllGather(gpu.a, gpu.b, COUNT, ncclFloat32, gpu.comm, gpu.stream);
    assert_violation("outside their allocation");
    ncclAllGather(gpu.a + gpu.peer, gpu.a, 1, ncclFloat32, gpu.comm, gpu.stream);
    assert_violation("in-place offset");
    ncclReduceScatter(gpu.a, gpu.a + gpu.peer, 1, ncclFloat32, ncclSum, gpu.comm, gpu.stream);
    assert_violation("in-place offset");
    assert_int_equal(ncclAllGather(gpu.a + gpu.rank, gpu.a, 1, ncclFloat32, gpu.comm, gpu.stream),
                     ncclSuccess);
    assert_int_equal(
        ncclReduceScatter(gpu.a, gpu.a + gpu.rank, 1, ncclFloat32, ncclSum, gpu.comm, gpu.stream),
        ncclSuccess);
    cudaStreamSynchronize(gpu.stream);
    assert_string_equal(fake_gpu.violation, "");
    close_gpu();
}

static void unequal_counts_are_caught(void **state)
{
    (void)state;
    open_gpu();
    ncclAllGather(gpu.a, gpu.b, 1 + (size_t)gpu.rank, ncclFloat32, gpu.comm, gpu.stream);
    assert_violation("unequal counts");
    close_gpu();
}

static void mismatched_order_is_caught_across_communicators(void **state)
{
    (void)state;
    open_gpu();
    for (int i = 0; i < 2; i++)
        ncclAllReduce(gpu.a, gpu.b, 1, ncclFloat32, ncclSum, i == gpu.rank ? gpu.comm : gpu.other,
                      gpu.stream);
    assert_violation("mismatched order");
    close_gpu();
}

static void sends_that_need_a_group_do_not_end_without_one(void **state)
{
    (void)state;
    open_gpu();
    ncclSend(gpu.a, 1, ncclFloat32, gpu.peer, gpu.comm, gpu.stream);
    ncclRecv(gpu.b, 1, ncclFloat32, gpu.peer, gpu.comm, gpu.stream);
    for (int i = 0; i < 20; i++) {
        MPI_Barrier(MPI_COMM_WORLD);
        assert_int_equal(cudaStreamQuery(gpu.stream), cudaErrorNotReady);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    close_gpu();
}

static void a_reshard_begins_after_the_callers_stream(void **state)
{
    (void)state;
    sbp_comm *comm = NULL;
    sbp_comm_options options = world.options;
    float values[2] = {1 + (float)world.comm->rank, 0};
    open_gpu();
    options.cuda_stream = gpu.stream;
    assert_ok(sbp_comm_create(&comm, MPI_COMM_WORLD, &options, &test_error));
    checked_reshard c = check_prepare(comm, route_of("1", SBP_FP32, "2", "P", "B"));
    cudaMemcpyAsync(c.from, values, sizeof(float), cudaMemcpyHostToDevice, gpu.stream);
    assert_ok(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error));
    assert_ok(sbp_reshard_end(c.reshard, &test_error));
    cudaMemcpyAsync(values + 1, c.to, sizeof(float), cudaMemcpyDeviceToHost, gpu.stream);
    cudaStreamSynchronize(gpu.stream);
    assert_true(values[1] == 3);
    check_free(&c);
    sbp_comm_free(comm);
    close_gpu();
}

/* The transport's clock stands still, except in calls that are meant to time out. Otherwise a rank
 * that the system kept waiting would trip the short timeouts below. */
static double seconds_per_reading;

double MPI_Wtime(void)
{
    static double now_s;
    now_s += seconds_per_reading;
    return now_s;
}

static void start_clock(void)
{
    seconds_per_reading = 1e-4;
}

static void stop_clock(void)
{
    seconds_per_reading = 0;
}

/* Afterwards every call fails alike, and all can be freed. */
static void check_abort(bool takes_part, double timeout_s, const char *words)
{
    const fake_gpu_state before = fake_gpu;
    sbp_comm *comm = NULL;
    sbp_comm_options options = world.options;
    options.timeout_s = timeout_s;
    assert_ok(sbp_comm_create(&comm, MPI_COMM_WORLD, &options, &test_error));
    sbp_route reversed =
        *route_of("4,4", SBP_FP32, "2", "S0", "S1"); /* for a second communicator */
    reversed.placement[0].ranks = reversed.placement[1].ranks = (const int[]){1, 0};
    checked_reshard c = check_prepare(comm, &reversed);
    if (takes_part) {
        assert_ok(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error));
        if (timeout_s > 0)
            start_clock();
        assert_refused(sbp_reshard_end(c.reshard, &test_error), SBP_ERR_COMM, words);
        stop_clock();
        assert_int_equal(fake_gpu.aborts - before.aborts, 2);
        assert_refused(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error), SBP_ERR_COMM,
                       words);
    }
    check_free(&c);
    sbp_comm_free(comm);
    assert_int_equal(fake_gpu.allocations, before.allocations);
    assert_int_equal(fake_gpu.communicators, before.communicators);
    drop_messages();
}

static void a_network_fault_aborts(void **state)
{
    (void)state;
    fake_gpu.network_down = true;
    check_abort(true, 0, "the network failed");
    fake_gpu.network_down = false;
}

static void a_rank_that_never_comes_aborts_after_the_timeout(void **state)
{
    (void)state;
    check_abort(world.comm->rank == 0, 0.1, "did not finish within 0.1 s");
}

static sbp_comm *hasty_comm(void)
{
    sbp_comm *comm = NULL;
    sbp_comm_options options = world.options;
    options.timeout_s = 0.1;
    assert_ok(sbp_comm_create(&comm, MPI_COMM_WORLD, &options, &test_error));
    return comm;
}

static void connecting_ends_after_the_timeout(void **state)
{
    (void)state;
    const fake_gpu_state before = fake_gpu;
    sbp_comm *comm = hasty_comm();
    checked_reshard c = check_prepare(comm, route_of("4", SBP_FP32, "2", "P", "B"));
    fake_gpu.peer_missing = true;
    start_clock();
    assert_refused(sbp_reshard_begin(c.reshard, c.to, c.from, &test_error), SBP_ERR_COMM,
                   "did not finish within 0.1 s, in all_reduce");
    check_free(&c);
    sbp_comm_free(comm);
    sbp_comm_options options = world.options;
    options.timeout_s = 0.1;
    assert_refused(sbp_comm_create(&comm, MPI_COMM_WORLD, &options, &test_error), SBP_ERR_COMM,
                   "did not finish within 0.1 s, in starting");
    stop_clock();
    fake_gpu.peer_missing = false;
    assert_int_equal(fake_gpu.communicators, before.communicators);
    drop_messages();
}

static sbp_transfer *all_reduce(sbp_comm *comm, bool is_background)
{
    sbp_transfer *transfer = NULL;
    assert_ok(sbp_transfer_prepare(&transfer, comm->arena, comm,
                                   route_of("1", SBP_FP32, "2", "P", "B"), 0, is_background,
                                   &test_error));
    assert_ok(sbp_transfer_connect(transfer, &test_error));
    return transfer;
}

static void the_version_that_hangs_gets_blocking_communicators(void **state)
{
    (void)state;
    int usual = fake_gpu.nccl_version;
    fake_gpu.nccl_version = NCCL_VERSION(2, 26, 2);
    sbp_comm_free(hasty_comm());
    fake_gpu.nccl_version = usual;
    assert_string_equal(fake_gpu.violation, "");
}

/* The stand-in aborts where a real launch or copy would block for ever. */
static void kernels_and_copies_behind_a_stuck_collective_end_after_the_timeout(void **state)
{
    (void)state;
    for (int copies = 0; copies < 2; copies++) {
        sbp_comm *comm = hasty_comm();
        const sbp_device *dev = comm->device;
        sbp_transfer *transfer = all_reduce(comm, false);
        float *value = NULL;
        assert_ok(sbp_comm_alloc((void **)&value, comm, comm->arena, sizeof *value, &test_error));
        if (comm->rank == 0) {
            assert_ok(sbp_transfer_begin(transfer, value, value, NULL, &test_error));
            assert_ok(sbp_transfer_end(transfer, &test_error));
            start_clock();
            for (int i = 0; i < 2000 && !copies; i++)
                dev->set(dev, value, 1);
            dev->download(dev, &(float){0}, value, sizeof *value);
            assert_refused(sbp_comm_wait(comm, &test_error), SBP_ERR_COMM, "did not finish");
            stop_clock();
        }
        sbp_comm_free(comm);
        drop_messages();
    }
}

/* Rank 1 comes to the background collective only when the other has ended on both. */
static void background_traffic_holds_up_no_other(void **state)
{
    (void)state;
    sbp_comm *comm = world.comm;
    const sbp_device *dev = comm->device;
    sbp_transfer *slow = all_reduce(comm, true);
    sbp_transfer *urgent = all_reduce(comm, false);
    float sums[2] = {1 + (float)comm->rank, 10 + (float)comm->rank};
    float *values = NULL;
    assert_ok(sbp_comm_alloc((void **)&values, comm, comm->arena, sizeof sums, &test_error));
    dev->upload(dev, values, sums, sizeof sums);
    if (comm->rank == 0)
        assert_ok(sbp_transfer_begin(slow, values, values, NULL, &test_error));
    assert_ok(sbp_transfer_begin(urgent, values + 1, values + 1, NULL, &test_error));
    assert_ok(sbp_transfer_end(urgent, &test_error));
    assert_ok(sbp_comm_wait(comm, &test_error));
    if (comm->rank == 1)
        assert_ok(sbp_transfer_begin(slow, values, values, NULL, &test_error));
    assert_ok(sbp_transfer_end(slow, &test_error));
    dev->download(dev, sums, values, sizeof sums);
    assert_true(sums[0] == 3 && sums[1] == 21);
}

static void ranks_take_the_gpus_of_their_numbers(void **state)
{
    (void)state;
    sbp_comm *comm = NULL;
    assert_int_equal(fake_gpu.device, world.comm->rank);
    fake_gpu.gpus = 1;
    assert_refused(sbp_comm_create(&comm, MPI_COMM_WORLD, &world.options, &test_error),
                   SBP_ERR_INPUT, "2 ranks share one GPU");
    fake_gpu.gpus = world.comm->rank ? 0 : 8;
    assert_refused(sbp_comm_create(&comm, MPI_COMM_WORLD, &world.options, &test_error),
                   SBP_ERR_INPUT, "rank 1: no GPU can be used here");
    fake_gpu.gpus = 8;
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(work_waits_until_its_stream_is_waited_on),
        cmocka_unit_test(the_host_cannot_touch_device_memory),
        cmocka_unit_test(bad_buffers_are_caught),
        cmocka_unit_test(unequal_counts_are_caught),
        cmocka_unit_test(mismatched_order_is_caught_across_communicators),
        cmocka_unit_test(sends_that_need_a_group_do_not_end_without_one),
        cmocka_unit_test(a_reshard_begins_after_the_callers_stream),
        cmocka_unit_test(a_network_fault_aborts),
        cmocka_unit_test(a_rank_that_never_comes_aborts_after_the_timeout),
        cmocka_unit_test(connecting_ends_after_the_timeout),
        cmocka_unit_test(kernels_and_copies_behind_a_stuck_collective_end_after_the_timeout),
        cmocka_unit_test(the_version_that_hangs_gets_blocking_communicators),
        cmocka_unit_test(background_traffic_holds_up_no_other),
        cmocka_unit_test(ranks_take_the_gpus_of_their_numbers),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
